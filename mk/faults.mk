# make test-faults   runs SEEDS jobs (500) from seed FIRST (0), each with one fault at a random point of its life
.PHONY: test-faults

test-faults: all
	SECMPI_TEST_SEEDS=$(or $(SEEDS),500) SECMPI_TEST_FIRST_SEED=$(or $(FIRST),0) \
		$(CARGO) test $(TEST_FLAGS) --workspace --test life -- --nocapture faults::
