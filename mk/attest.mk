# make synthetic   builds the programs with which tests run jobs on synthetic evidence, in build/tests/synthetic
# make test-model  searches the models in model/ for attacks; VERIFPAL names the program (model/README.md)
# make test-cloud-arguments   has gcloud, az and aws parse all that `secmpi cloud` passes to them
VERIFPAL ?= verifpal

.PHONY: synthetic test-model test-cloud-arguments

# Naming a test brings in the features of the dev-dependencies, so all that this compiles serves `make test` too.
synthetic: programs
	$(CARGO) build $(TEST_FLAGS) --workspace --bin secmpi --bin secmpi-agent --test attest_snp
	@scripts/assemble $(CARGO_OUT) build/tests/synthetic
	@install -C -t build/tests/synthetic/bin $(TEST_OUT)/secmpi $(TEST_OUT)/secmpi-agent

test-model:
	model/check.py '$(VERIFPAL)' model/*.vp

test-cloud-arguments: all synthetic
	$(CARGO) test $(TEST_FLAGS) --workspace --test cloud -- --ignored $(TESTS)
