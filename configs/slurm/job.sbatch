#!/bin/sh
# Usage: sbatch job.sbatch POLICY PROGRAM [ARGS]
#
# Slurm sends this script, its arguments, its environment and its output in clear, and keeps them on its servers.
# Put no secret in them: have the program read and write files instead.
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4

policy=$1
shift

# Hosts and slots come from the allocation. Starting the program with srun instead would not protect it.
exec secmpi run --policy "$policy" --receipt "receipt-$SLURM_JOB_ID.json" "$@"
