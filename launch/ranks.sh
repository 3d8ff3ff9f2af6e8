#!/usr/bin/env bash
# Sourced by the scripts that start DeepSpeed's launcher. That launcher must never get a signal: it either leaves its
# ranks running, or kills by name on every host and allows a save 30 s. So the scripts signal the ranks themselves.

# DeepSpeed's options, up to the program that each rank runs.
deepspeed=(deepspeed --log_level warning --master_port "${MASTER_PORT:-29500}" --no_python --no_local_rank)

# Prints a line that brings back this shell's choice of GPUs. DeepSpeed replaces it with a hostfile's slot numbers.
visible_devices() {
    [[ -z ${CUDA_VISIBLE_DEVICES:-} ]] || printf 'export CUDA_VISIBLE_DEVICES=%q\n' "$CUDA_VISIBLE_DEVICES"
}

# Prints the program of one rank. Arguments: the options of `dstrainer train`.
# It is a file because DeepSpeed takes some options for its own, and pdsh takes quotes and % apart.
rank_program() {
    # shellcheck disable=SC2016  # each rank expands these
    printf '%s\n' 'export DSTRAINER_JOB=${0%/*}' 'echo $$ >>"$DSTRAINER_JOB/ranks"' '[[ ! -e $DSTRAINER_JOB/stop ]] || exit 75'
    visible_devices
    printf '%q ' exec "$(command -v python)" -u -m dstrainer train "$@"
    echo
}

# The processes of a job on this host, known by a variable that they inherit: an id alone may have been reused.
job_processes() {
    grep -lsxzF "DSTRAINER_JOB=$1" /proc/[0-9]*/environ | cut -d/ -f3
}

# The ranks save and leave; those that have not started yet never do.
ask_to_stop() {
    touch "$1/stop" "$1/ranks"
    job_processes "$1" | grep -xFf "$1/ranks" | xargs -r kill -TERM 2>/dev/null || true
}

clear_away() {
    job_processes "$1" | xargs -r kill -KILL 2>/dev/null || true
    rm -rf -- "$1"
}

# Runs a command if this script is killed outright. $guard is the process that waits for that.
unless_killed() {
    set -m
    { while kill -0 $$; do sleep 1; done; "$@"; } </dev/null &>/dev/null &
    guard=$!
    set +m
}

# Runs this host's ranks, and returns their status. Arguments: DeepSpeed's options, then --, then those of train.
run_here() {
    local options=() job launcher status=0
    while [[ $1 != -- ]]; do options+=("$1") && shift; done
    job=$(mktemp -d)
    rank_program "${@:2}" >"$job/rank"
    trap 'ask_to_stop "$job"' TERM INT HUP USR1
    unless_killed ask_to_stop "$job"
    # In a session of its own, which Ctrl-C does not reach.
    setsid "${deepspeed[@]}" "${options[@]}" bash "$job/rank" &
    launcher=$!
    while kill -0 "$launcher" 2>/dev/null; do wait "$launcher" || true; done
    wait "$launcher" || status=$?
    # DeepSpeed reports success when its own child has been killed. The ranks are saving then.
    while job_processes "$job" | grep -qsxFf "$job/ranks"; do
        ((status)) || status=1
        sleep 1 || true
    done
    kill -- "-$guard"
    clear_away "$job"
    return "$status"
}
