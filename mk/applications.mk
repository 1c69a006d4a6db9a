# make test-applications    compares OpenFOAM, PyTorch and Dask under secmpi and under stock mpirun,
#                           and follows the guides that need PyTorch, PyPI or perf
.PHONY: test-applications
test-applications: all
	@scripts/setup test applications
	$(CARGO) test $(TEST_FLAGS) --workspace --test comparing --test bench --test manual -- --ignored $(TESTS)
