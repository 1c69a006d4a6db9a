# make test-applications    compares OpenFOAM, PyTorch and Dask under secmpi and under stock mpirun
.PHONY: test-applications
test-applications: all
	@scripts/setup test applications
	$(CARGO) test $(CARGO_FLAGS) --workspace --test comparing -- --ignored $(TESTS)
