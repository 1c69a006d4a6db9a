# make test-scale   runs all-to-all jobs of up to 128 ranks on 32 local nodes, and prints their figures
.PHONY: test-scale

test-scale: all
	$(CARGO) test $(CARGO_FLAGS) --workspace --test scale -- --ignored --nocapture
