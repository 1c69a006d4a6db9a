# make synthetic   builds the programs with which tests run jobs on synthetic evidence, in build/tests/synthetic
.PHONY: synthetic

# Naming a test brings in the features of the dev-dependencies, so all that this compiles serves `make test` too.
synthetic: programs
	$(CARGO) build $(CARGO_FLAGS) --workspace --bin secmpi --bin secmpi-agent --test attest_snp
	@scripts/assemble $(CARGO_OUT) build/tests/synthetic
