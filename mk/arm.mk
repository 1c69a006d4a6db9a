# Arm nodes (docs/arm.md). Only these targets need a cross toolchain.
#
# make test-arm-ci  boots the loader under QEMU, which needs neither Hafnium nor Kitten

ARM_BARE = aarch64-unknown-none-softfloat
ARM_OUT = $(abspath $(or $(CARGO_TARGET_DIR),target))
ARM_TEST = SECMPI_TEST_LOADER=$(ARM_OUT)/$(ARM_BARE)/arm/secmpi-loader \
	SECMPI_TEST_PAYLOAD=$(ARM_OUT)/$(ARM_BARE)/arm/test-payload $(CARGO) test $(CARGO_FLAGS)

# Succeeds if Rust has, or rustup can add, the standard library of a target.
arm_target = { [ -d "$$(rustc --print target-libdir --target $1)" ] || { [ $(SETUP) != no ] && rustup target add $1; }; }

.PHONY: arm-loader test-arm-ci

arm-loader: setup
	@$(call arm_target,$(ARM_BARE))
	$(CARGO) build --locked --profile arm --target $(ARM_BARE) -p secmpi-loader --features bare-metal

test-arm-ci: setup
	@if $(call arm_target,$(ARM_BARE)); then \
		scripts/setup arm-run && $(MAKE) arm-loader && \
		$(ARM_TEST) -p secmpi-hafnium --test loader -- --ignored --skip under_hafnium; \
	else echo "SKIPPED, not passed: the loader's tests need Rust's $(ARM_BARE) target"; fi
