# Keeps the agent's shell alive. A command runs between `__ageval_begin` and `__ageval_end`, inside a loop of one round.
# Descriptors 98 and 99 are the output streams. Builtins are named as such, because a mock may shadow them.

__ageval_begin() {
    __ageval_running=1 __ageval_code=
    # The current folder may have been removed and made again.
    [[ . -ef ${PWD-} ]] || \builtin cd -- "${PWD-}" || \builtin :
    \builtin set "-E$__ageval_options"
}

__ageval_end() {
    __ageval_running=
    # These two stay off between commands, where they would act on this code.
    __ageval_options=${-//[^ex]/}${__ageval_code:+$__ageval_errexit}
    \builtin set +ex
    \builtin printf '\036%s%03d' "$__ageval_marker" "${__ageval_code:-$1}" >&98
    \builtin printf '\036%s000' "$__ageval_marker" >&99
}

# Give up the rest of the command with the exit code $1: leave each function and loop, up to the one around it all.
__ageval_abandon() {
    [[ $__ageval_running && ! $__ageval_code && $BASH_SUBSHELL == 0 && ${BASHPID-$$} == "$$" ]] || \builtin return 0
    __ageval_code=$1 __ageval_errexit=${-//[^e]/}
    \builtin set +e
    # With extdebug, a DEBUG trap that fails skips the command, and one that gives 2 returns from the function.
    \builtin shopt -s extdebug
    \builtin trap '{
        if [[ $BASH_COMMAND == __ageval_end* ]]; then \builtin trap - DEBUG; \builtin shopt -u extdebug
        elif [[ ${FUNCNAME-} == __ageval_abandon ]]; then \builtin :
        elif [[ ${FUNCNAME-}${BASH_SOURCE-} ]]; then __ageval_give 2
        else ! \builtin break 9999; fi
    } 2>/dev/null' DEBUG
}

__ageval_give() { \builtin return "$1"; }

# Some errors end bash whatever is done, such as an unset variable under `set -u`. Print a script that gives the next
# shell this one's state.
__ageval_save() {
    __ageval_options=${-//[^ex]/}${__ageval_code:+$__ageval_errexit}
    \builtin set +ex
    \builtin printf '\\builtin cd -- %q\n' "${PWD-}"
    \builtin local IFS=$'\n' __ageval_name
    for __ageval_name in $(\builtin compgen -v); do
        case $__ageval_name in
        BASH* | FUNCNAME | IFS | LINENO | *RANDOM | SECONDS | EPOCH* | DIRSTACK | GROUPS | PIPESTATUS | _) ;;
        *) \builtin declare -p "$__ageval_name" ;;
        esac
    done
    \builtin shopt -p
    \builtin declare -f
    \builtin alias -p
    \builtin umask -p
    \builtin set +o
}

# Whoever asks for the end gets a new shell, without the saved state.
function exit {
    { \builtin set -- "${@-$?}"; __ageval_running=; } 2>/dev/null
    \builtin exit "$@"
}

# Say which process the shell is, in one write, so that no background job's output gets in between.
__ageval_announce() {
    \builtin printf '\036%s999%s\036%s999' "$__ageval_marker" $$ "$__ageval_marker" >&98
}

__ageval_running= __ageval_code= __ageval_options=
\builtin trap '{ __ageval_abandon 124; } 2>/dev/null' URG
\builtin trap '{ __ageval_status=$?; [[ $- != *e* ]] || __ageval_abandon "$__ageval_status"; } 2>/dev/null' ERR
\builtin trap '{ [[ ! $__ageval_running ]] || __ageval_save >|"$__ageval_state_file"; } 2>/dev/null' EXIT
