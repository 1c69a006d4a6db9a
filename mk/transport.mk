# make WOLFSSL=yes    builds the transport with wolfCrypt for AES-256-GCM, which puts that file under the GPL
# make test-wolfssl   runs a job between such a transport and the default one
# make test-soak      runs a job for ten minutes over a link that loses packets; SOAK_SECONDS changes that
# make test-outage    cuts the link under 16 sockets of a job for 35 s, and prints how soon the last one resumes
.PHONY: wolfssl-transport test-wolfssl test-soak test-outage

WOLFSSL_PROFILE = $(if $(filter yes,$(WOLFSSL)),$(PROFILE),$(TEST_PROFILE))

# The whole workspace's features, so that no dependency is compiled a second time.
wolfssl-transport: programs
	@scripts/setup wolfssl
	$(CARGO) build --locked --profile $(WOLFSSL_PROFILE) --workspace --lib --features secmpi-uct/wolfssl
	install -D -m 644 -t build/$(if $(filter yes,$(WOLFSSL)),lib/secmpi,tests/wolfssl) \
		$(call output_of,$(WOLFSSL_PROFILE))/libuct_sectcp.so

ifeq ($(WOLFSSL),yes)
all: wolfssl-transport
endif

test-wolfssl: all wolfssl-transport
	$(CARGO) test $(TEST_FLAGS) --workspace --test transport -- --ignored wolfcrypt

test-soak: all
	SOAK_SECONDS=$(or $(SOAK_SECONDS),600) $(CARGO) test $(TEST_FLAGS) --workspace --test soak -- --nocapture

test-outage: all
	SECMPI_TEST_OUTAGE=35 $(CARGO) test $(TEST_FLAGS) --workspace --test rank_outages -- --nocapture sockets
