#!/usr/bin/env bash
# Trains on the hosts of a hostfile, through ssh and pdsh, and restarts a failed run on those that still answer.
# Usage, with dstrainer's environment active: launch/hostfile.sh HOSTFILE [options of dstrainer train]
# TERM or Ctrl-C saves and leaves with status 75. docs/multi-node.md describes the variables.
set -eu
# shellcheck source=launch/ranks.sh
source "$(dirname "$0")/ranks.sh"

say() { echo "hostfile.sh: $*" >&2; }
refuse() { say "$@" && exit 2; }

max_restarts=${MAX_RESTARTS:-3} min_hosts=${MIN_HOSTS:-1} timeout=${HOST_TIMEOUT:-120}
(($#)) || refuse "usage: $0 HOSTFILE [options of dstrainer train]"
[[ "$max_restarts $min_hosts $timeout" =~ ^(0|[1-9][0-9]*)( [1-9][0-9]*){2}$ ]] ||
    refuse "MAX_RESTARTS must be a whole number, and MIN_HOSTS and HOST_TIMEOUT whole numbers from 1."
command -v pdsh >/dev/null || refuse "pdsh is missing. Install it, or run launch/no_ssh.sh on each host."
listed=$(python -m dstrainer.hostfile "$1")
program=$(python -m dstrainer.hostfile && rank_program "${@:2}")
# Without these, ssh waits for ever on a host that has lost power.
ssh_options=(-o BatchMode=yes -o "ConnectTimeout=$timeout" -o "ServerAliveInterval=$(((timeout + 3) / 4))" -o ServerAliveCountMax=3)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
env | grep -E '^(PATH|LD_LIBRARY_PATH|DS_ACCELERATOR)=' >"$scratch/environment"

# Runs a command, which may be one of these functions, on each of $hosts. Each host's output goes to a file.
on_hosts() {
    local host calls=()
    for host in "${hosts[@]}"; do
        { declare -f visible_devices job_processes ask_to_stop clear_away prepare && printf '%q ' "$@"; } |
            setsid ssh "${ssh_options[@]}" "$host" bash -s >"$scratch/$1-$host" &
        calls+=($!)
    done
    until wait "${calls[@]}" || (($? <= 128 || $? == 255)); do :; done
}

# Stores the ranks' program, which holds secrets, in memory. Prints the address at which ssh came in.
prepare() {
    local address
    mkdir -m 700 "$1" && { visible_devices && echo "$2"; } >"$1/rank" || return
    read -r _ _ address _ <<<"$SSH_CONNECTION"
    [[ $address != 127.* && $address != *:* ]] || read -r address _ < <(hostname -I)
    echo "ready at $address"
}

# Leaves in $hosts, and in a hostfile, those that answer, and in $master the address of the first.
call_the_roll() {
    local host slots address
    mapfile -t hosts < <(cut -d' ' -f1 <<<"$listed")
    on_hosts prepare "$job" "$program"
    hosts=() master=
    while read -r host slots; do
        address=$(sed -n 's/^ready at //p' "$scratch/prepare-$host")
        [[ -n $address ]] || { say "$host does not answer, and is left out." && continue; }
        [[ $host != "${listed%% *}" ]] || address=${MASTER_ADDR:-$address}
        hosts+=("$host") master=${master:-$address}
        echo "$host $slots"
    done <<<"$listed" >"$scratch/hostfile"
}

# Sets $status to that of the first host to fail. A frozen rank would hold pdsh for ever, so the others get $timeout.
run_on_hosts() {
    local output errors launcher line give_up=
    exec {output}>&1 {errors}< <(
        cd / && DS_ENV_FILE=$scratch/environment PDSH_SSH_ARGS_APPEND="${ssh_options[*]} ${PDSH_SSH_ARGS_APPEND:-}" \
            exec setsid "${deepspeed[@]}" --hostfile "$scratch/hostfile" --force_multi --no_ssh_check \
            --master_addr "$master" bash "$job/rank" 2>&1 >&"$output" </dev/null
    )
    launcher=$! status=
    while ((SECONDS < ${give_up:-SECONDS + 1})); do
        [[ $stop != asked ]] || { stop=sent && on_hosts ask_to_stop "$job"; }
        if IFS= read -r -t 1 -u "$errors" line; then line+=$'\n'; elif (($? <= 128)); then break; fi
        printf %s "$line" >&2 || true
        if [[ -z $status && $line =~ ^pdsh@.*\ ssh\ (exited\ with\ exit\ code\ ([0-9]+)|killed) ]]; then
            status=${BASH_REMATCH[2]:-1} give_up=$((SECONDS + timeout))
        fi
    done
    [[ -z $status ]] || kill -KILL -- "-$launcher" 2>/dev/null || true
    wait "$launcher" || status=${status:-$?}
    exec {output}>&- {errors}<&-
}

stop=
trap 'stop=${stop:-asked}' TERM INT HUP USR1
trap : PIPE
for ((restarts = 0; ; restarts++)); do
    job=/dev/shm/dstrainer-$(</proc/sys/kernel/random/uuid)
    call_the_roll
    if ((${#hosts[@]} < min_hosts)); then
        say "${#hosts[@]} host(s) answer, and MIN_HOSTS is $min_hosts." && status=1
    else
        say "starting on ${hosts[*]}."
        unless_killed on_hosts ask_to_stop "$job"
        run_on_hosts
        kill -- "-$guard"
    fi
    ((${#hosts[@]} == 0)) || on_hosts clear_away "$job"
    # Finished, a mistake that a restart would repeat, or stopped on purpose.
    [[ ! ${status:=0} =~ ^(0|2|75)$ ]] || exit "$status"
    [[ -z $stop ]] || { say "stopped without a new checkpoint." && exit 1; }
    ((restarts < max_restarts)) || { say "giving up after $restarts restart(s)." && exit 1; }
    say "the run failed; restart $((restarts + 1)) of $max_restarts."
    # Hosts that are rebooting get time to come back.
    ((${#hosts[@]} >= min_hosts)) || { sleep "$timeout" & wait $! || { kill $! && exit 1; }; }
done
