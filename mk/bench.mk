# The MPI program behind the built-in workloads of `secmpi bench`.
MPICC ?= mpicc

all: build/libexec/secmpi/secmpi-bench-mpi

build/libexec/secmpi/secmpi-bench-mpi: $(wildcard bench/mpi/*.[ch])
	@mkdir -p $(@D)
	$(MPICC) -std=c11 -O2 -Wall -Wextra $(CFLAGS) $(LDFLAGS) -o $@ $(filter %.c,$^)
