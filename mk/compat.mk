# make test-compat    runs other people's tests over sectcp; TESTS=WORD picks some by name
# It fetches them into COMPAT_DIR, outside the checkout.
COMPAT_DIR ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/secmpi/compat

.PHONY: test-compat
test-compat: all
	@scripts/setup test compat
	tests/compat/fetch '$(COMPAT_DIR)'
	SECMPI_TEST_COMPAT='$(abspath $(COMPAT_DIR))' $(CARGO) test $(TEST_FLAGS) --workspace --test compat -- \
		--ignored --test-threads 1 $(TESTS)
