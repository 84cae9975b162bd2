#!/bin/bash
# Two rules with GPUs and one that joins them; then a rule that fails, which Snakemake must notice.
set -eu
cat > Snakefile <<'END'
rule join:
    input: "a.txt", "b.txt"
    output: "joined"
    shell: "cat {input} > {output}"

rule part:
    output: "{name}.txt"
    threads: 2
    resources: gpu=1, mem_mb=500, runtime=5
    shell: "echo {wildcards.name} $SLURM_GPUS_ON_NODE $SLURM_CPUS_PER_TASK > {output}"

rule broken:
    output: "never"
    shell: "exit 3"
END
options=(--executor slurm --jobs 2 --slurm-init-seconds-before-status-checks 2 --seconds-between-status-checks 2)
snakemake "${options[@]}" > good.log 2>&1
diff joined - <<< $'a 1 2\nb 1 2'
snakemake broken "${options[@]}" > broken.log 2>&1 && exit 1
grep -q "SLURM status is: 'FAILED'" broken.log
