# make test-scale   runs all-to-all jobs of up to 128 ranks on 32 local nodes, and prints their figures
# make test-slurm-array   submits an array of 100 tasks to a real Slurm
.PHONY: test-scale test-slurm-array

test-scale: all
	$(CARGO) test $(TEST_FLAGS) --workspace --test scale -- --ignored --nocapture

test-slurm-array: all
	$(CARGO) test $(TEST_FLAGS) --workspace --test slurm_submit -- --ignored

# The MPI program that `secmpi doctor` runs.
all: build/libexec/secmpi/secmpi-probe

build/libexec/secmpi/secmpi-probe: launcher/src/doctor/probe.c
	@mkdir -p $(@D)
	$(MPICC) -std=c11 -O2 -Wall -Wextra $(CFLAGS) $(LDFLAGS) -o $@ $<
