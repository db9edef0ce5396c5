# Runs the agent's shell, stops its commands and starts it again, all from inside the sandbox and on the same streams,
# so that background servers outlast both. It uses only builtins, which work when no more processes can be started.

list_processes() {
    if [[ -e /proc/self/stat ]]; then
        processes=(/proc/[0-9]*)
        processes=("${processes[@]#/proc/}")
    else
        processes=($(ps -A -o pid=))
    fi
}

read_parent() {
    if [[ -e /proc/self/stat ]]; then
        # After the name come the state and the parent.
        parent=
        read -r -d '' parent <"/proc/$1/stat"
        set -- ${parent##*) }
        parent=$2
    else
        parent=$(($(ps -o ppid= -p "$1")))
    fi
}

# Send the signal $2 to the shell $1, and kill what its current command has started.
stop_command() {
    local found=" $1 " spared=" ${earlier[*]} " again=1 process
    kill "-$2" "$1"
    while [[ $again ]]; do
        again=
        list_processes
        for process in "${processes[@]}"; do
            [[ $spared$found == *" $process "* ]] && continue
            read_parent "$process"
            [[ $parent && $found == *" $parent "* ]] || continue
            # All are frozen before any is killed, or their children could no longer be traced to them.
            kill -STOP "$process"
            found+="$process " again=1
        done
    done
    kill -KILL ${found#" $1 "}
}

# Each request ends with a NUL, and its first letter gives its kind.
serve_requests() {
    LC_ALL=C
    trap '' HUP INT TERM
    while IFS= read -r -d '' request; do
        case $request in
        R*) list_processes; earlier=("${processes[@]}"); printf '%s\n' "${request:1}" ;;
        S*) stop_command ${request:1} ;;
        *) return ;;
        esac
    done 2>/dev/null
}

# Start a shell for each line that is the marker $1, and report its end, and whether it left its state in the file $2.
# Other lines were meant for a shell that died.
run_shells() {
    trap : HUP INT TERM
    while read -r line; do
        [[ $line == "$1" ]] || continue
        (exec -a bash "$BASH" --noprofile --norc) 98>&1 99>&3 3>&- >/dev/null
        code=$((256 + $?))
        [[ -s $2 ]] && code=$((256 + code))
        printf '\036%s%03d' "$1" "$code"
        printf '\036%s000' "$1" >&3
    done 3>&2 2>/dev/null
}

output_is_in_use() {
    local process
    for process in /proc/[0-9]*; do
        # The first process of a sandbox, and whatever started this one, only pass the streams on.
        case ${process#/proc/} in 1 | "$$" | "$PPID") continue ;; esac
        [[ $process/fd/1 -ef /proc/$$/fd/1 || $process/fd/2 -ef /proc/$$/fd/1 || $process/fd/2 -ef /proc/$$/fd/2 ]] && return
    done
    return 1
}

supervise() {
    set +eu
    trap : HUP INT TERM
    serve_requests | run_shells "$@"
    # A server that logs to these streams would break if they were closed, so stay until the environment ends it.
    if output_is_in_use; then
        printf '\036%s000' "$1"
        read -r _
    fi
    exit
}
