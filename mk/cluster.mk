# make test-scale   runs all-to-all jobs of up to 128 ranks on 32 local nodes, and prints their figures
.PHONY: test-scale

test-scale: all
	$(CARGO) test $(TEST_FLAGS) --workspace --test scale -- --ignored --nocapture

# The MPI program that `secmpi doctor` runs.
all: build/libexec/secmpi/secmpi-probe

build/libexec/secmpi/secmpi-probe: launcher/src/doctor/probe.c
	@mkdir -p $(@D)
	$(MPICC) -std=c11 -O2 -Wall -Wextra $(CFLAGS) $(LDFLAGS) -o $@ $<
