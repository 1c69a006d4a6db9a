# make test-soft-roce   runs a job over verbs, between two emulated guests that have Soft-RoCE
# make bench-carrier    measures what the rings and the carriers add to a short message
.PHONY: test-soft-roce bench-carrier

test-soft-roce: all
	@scripts/setup soft-roce
	tests/fabric/kernel target/soft-roce
	SECMPI_TEST_SOFT_ROCE='$(abspath target/soft-roce)' \
		$(CARGO) test $(TEST_FLAGS) --workspace --test fabric -- --ignored --nocapture soft_roce

bench-carrier: setup
	$(CARGO) test $(CARGO_FLAGS) --workspace --test carrier -- --ignored --nocapture cost
