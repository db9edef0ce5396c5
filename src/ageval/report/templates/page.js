"use strict";
const $ = (selector) => document.querySelector(selector);
const $$ = (selector) => [...document.querySelectorAll(selector)];
const served = "served" in document.body.dataset;
const dialog = $("#attempt");
let wantedStatus = "";

// Light and dark

function switchTheme() {
  const root = document.documentElement;
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = dark ? "light" : "dark";
  if (served) localStorage.theme = root.dataset.theme;
}

// Filter and search

function filter() {
  const words = $("#search").value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const chip of $$("[data-status]")) chip.ariaPressed = chip.dataset.status === wantedStatus;
  for (const group of $$(".rows")) {
    for (const row of group.children) {
      const [name, cells] = row.children;
      const about = words.length ? `${name.textContent} ${name.title} ` : "";
      let matched = false;
      for (const cell of cells.children) {
        const matches =
          (!wantedStatus || cell.classList.contains(wantedStatus)) &&
          words.every((word) => (about + cell.title).toLowerCase().includes(word));
        cell.classList.toggle("faded", !matches);
        matched ||= matches;
      }
      row.hidden = !matched;
    }
    group.hidden = [...group.children].every((row) => row.hidden);
  }
  $("#nothing").hidden = $$(".rows").some((group) => !group.hidden);
}

// One attempt, named by the address: #<task>/<number>

const cellOf = (hash) => $(`a.cell[href="${CSS.escape(hash)}"]`);

async function contentOf(key) {
  if (!served) return ($(`template[data-attempt="${CSS.escape(key)}"]`) ?? $("#absent")).content.cloneNode(true);
  const [task, number] = key.split("/");
  try {
    const response = await fetch(`${location.pathname}/attempt?task=${task}&number=${number}`);
    return parsed(await response.text());
  } catch {
    return $("#absent").content.cloneNode(true);
  }
}

function parsed(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  return template.content;
}

async function followAddress() {
  const hash = location.hash;
  if (!hash.includes("/")) return dialog.close();
  const content = await contentOf(hash.slice(1));
  if (hash !== location.hash) return;
  $("#sheet").replaceChildren(content);
  if (!dialog.open) dialog.showModal();
  $("#sheet").scrollTop = 0;
}

function closeAttempt() {
  const cell = cellOf(location.hash);
  history.pushState(null, "", location.pathname);
  dialog.close();
  cell?.focus();
}

function move(by) {
  const current = dialog.open ? cellOf(location.hash) : document.activeElement;
  const cells = $$("a.cell").filter((cell) => cell === current || !cell.classList.contains("faded"));
  const next = cells[cells.indexOf(current) + by];
  if (next && dialog.open) location.replace(next.hash);
  else next?.focus();
}

// Keeping up with a run

async function keepUp(version) {
  const began = performance.now();
  try {
    const response = document.hidden ? null : await fetch(location.pathname, { headers: { "If-None-Match": version } });
    if (response && response.status !== 304) {
      version = response.headers.get("ETag") ?? "";
      refresh(parsed(await response.text()));
    }
    $("#offline").hidden = true;
  } catch {
    $("#offline").hidden = false;
  }
  // A large run is asked less often, so that watching it does not slow it down.
  setTimeout(keepUp, Math.max(1000, 5 * (performance.now() - began)), version);
}

function refresh(page) {
  const focused = document.activeElement.hash;
  const chosen = $$("input:checked");
  for (const part of $$("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (!fresh) return location.reload();
    part.replaceWith(fresh);
  }
  for (const { name, value } of chosen) $(`input[name=${name}][value="${CSS.escape(value)}"]`)?.click();
  if (dialog) filter();
  if (focused) cellOf(focused)?.focus({ preventScroll: true });
}

// Wiring

document.addEventListener("click", async ({ target }) => {
  const button = target.closest("button");
  if (target === dialog || button?.matches("[data-close]")) closeAttempt();
  else if (button?.matches("#theme")) switchTheme();
  else if (button?.matches("[data-move]")) move(Number(button.dataset.move));
  else if (button?.matches("[data-status]")) {
    wantedStatus = button.dataset.status;
    filter();
  } else if (button?.matches("[data-copy]")) {
    getSelection().selectAllChildren(button.previousElementSibling);
    await navigator.clipboard.writeText(button.previousElementSibling.textContent);
    button.textContent = "Copied";
  }
});

if (dialog) {
  addEventListener("hashchange", followAddress);
  $("#search").addEventListener("input", filter);
  document.addEventListener("keydown", (event) => {
    const actions = { j: () => move(1), k: () => move(-1), "/": () => $("#search").focus() };
    if (dialog.open) actions.Escape = closeAttempt;
    if (event.target.matches("input") || event.ctrlKey || event.metaKey || event.altKey || !actions[event.key]) return;
    event.preventDefault();
    actions[event.key]();
  });
  filter();
  followAddress();
}

if (served && localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
if (served && $("[data-live]")) setTimeout(keepUp, 1000, document.body.dataset.served);
