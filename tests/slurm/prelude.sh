# shellcheck shell=bash
# What every case can call, beside the programs in bin/.

# Writes stdin to job.sh, below a #! line unless it has one.
script() {
    local text
    text=$(cat)
    [[ $text = '#!'* ]] || text=$'#!/bin/bash\n'$text
    echo "$text" > job.sh
}

# Submits the script on stdin with these options, and sets $id.
submit() {
    script
    id=$(sbatch --parsable "$@" job.sh 2> notes) || { cat notes; return 1; }
}

# Waits until the job has left the queue.
finish() {
    while [[ $(squeue -h -j "${1:-$id}" -o %i) ]]; do sleep 0.25; done
}

# Submits the script on stdin, waits for its end, and prints its default output files.
job() {
    submit "$@" || return
    finish "$id"
    cat "slurm-$id".out "slurm-$id"_*.out 2> /dev/null
    return 0
}

# Waits until squeue shows the job in this state.
reaches() {
    until [[ $(squeue -h -t all -j "${2:-$id}" -o %T) = "$1" ]]; do sleep 0.25; done
}

# Waits until the accounts have the job's end. Slurm calls a job "allocation" while it has only heard of its steps.
accounted() {
    finish "${1:-$id}"
    until sacct -n -j "${1:-$id}" -o State,JobName |
        awk '/PENDING|RUNNING|REQUEUED|allocation/ { live = 1 } END { exit live || !NR }'; do
        sleep 0.25
    done
}

# Prints the state and the exit code with which the job has ended.
outcome() {
    accounted "${1:-$id}"
    sacct -nXP -j "${1:-$id}" -o State,ExitCode
}

# Runs a command, and prints its exit status.
try() {
    "$@"
    echo "[exit $?]"
}

# The same, but prints only the part of its output that matches the pattern. gpulease may say more than Slurm.
says() {
    local pattern=$1 text status
    shift
    text=$("$@" 2>&1)
    status=$?
    grep -oE -m1 -- "$pattern" <<< "$text" || echo "$text"
    echo "[exit $status]"
}
