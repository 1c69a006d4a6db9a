# Arm nodes (docs/guides/arm.md). Only these targets need a cross toolchain.
#
# make arm          adds the loader, the relays, a Linux primary and the libraries of `secmpi cc` to build/
# make test-arm-ci  boots the loader under QEMU and builds the Linux module, which need neither Hafnium nor Kitten
# make test-arm     runs every Arm test; set HAFNIUM_IMAGE and KITTEN_IMAGE. ARM_RUNS=N repeats the MPI job N times

ARM_BARE = aarch64-unknown-none-softfloat
ARM_GUEST = aarch64-unknown-linux-gnu
ARM_OUT = $(abspath $(or $(CARGO_TARGET_DIR),target))
ARM_SYSROOT = $(ARM_OUT)/arm-sysroot
ARM_LIBRARIES = $(ARM_SYSROOT)/usr/lib/aarch64-linux-gnu
ARM_TREE = build/lib/secmpi/arm

# Kitten loads only static programs, at a fixed address.
ARM_RUSTFLAGS = -C target-feature=+crt-static -C relocation-model=static -L $(ARM_LIBRARIES)
ARM_CARGO = CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUSTFLAGS="$(ARM_RUSTFLAGS)" $(CARGO)
ARM_FLAGS = --locked --profile arm --target $(ARM_GUEST)
ARM_TEST = SECMPI_TEST_LOADER=$(ARM_OUT)/$(ARM_BARE)/arm/secmpi-loader \
	SECMPI_TEST_PAYLOAD=$(ARM_OUT)/$(ARM_BARE)/arm/test-payload $(CARGO) test $(TEST_FLAGS)

# Succeeds if Rust has, or rustup can add, the standard library of a target.
arm_target = { [ -d "$$(rustc --print target-libdir --target $1)" ] || { [ $(SETUP) != no ] && rustup target add $1; }; }

.PHONY: arm arm-loader arm-guest arm-linux test-arm test-arm-ci

arm: programs arm-loader arm-guest arm-linux

arm-loader: setup
	@$(call arm_target,$(ARM_BARE))
	$(CARGO) build --locked --profile arm --target $(ARM_BARE) -p secmpi-loader --features bare-metal
	install -C -D -m 644 -t $(ARM_TREE) $(ARM_OUT)/$(ARM_BARE)/arm/secmpi-loader

$(ARM_LIBRARIES)/libmpich.a:
	scripts/arm-sysroot $(ARM_SYSROOT)

arm-guest: setup $(ARM_LIBRARIES)/libmpich.a
	@scripts/setup arm-build arm-run
	@$(call arm_target,$(ARM_GUEST))
	$(ARM_CARGO) build $(ARM_FLAGS) $(addprefix -p secmpi-,kitten kitten-rank kitten-bench relay) --bins
	$(ARM_CARGO) rustc $(ARM_FLAGS) -p secmpi-kitten-rank --lib --features mpi --crate-type staticlib
	install -C -D -m 644 -t $(ARM_TREE) $(patsubst %,$(ARM_LIBRARIES)/lib%.a,mpich mpichfort ucp uct ucs ucm hwloc numa sodium)
	install -C -m 755 -t $(ARM_TREE) $(addprefix $(ARM_OUT)/$(ARM_GUEST)/arm/kitten-,agent relay self-test bench)
	install -C -m 644 $(ARM_OUT)/$(ARM_GUEST)/arm/libsecmpi_kitten_rank.a $(ARM_TREE)/libsecmpi_kitten.a
	install -C -D -m 644 -t $(ARM_TREE)/include $(ARM_SYSROOT)/usr/include/aarch64-linux-gnu/mpich/*.*

arm-linux: arm-guest
	@scripts/setup arm-linux
	scripts/arm-linux $(ARM_OUT)/arm-linux $(ARM_OUT)/$(ARM_GUEST)/arm/linux-relay $(ARM_TREE)

test-arm-ci: setup
	@scripts/setup arm-linux
	scripts/arm-linux $(ARM_OUT)/arm-linux
	aarch64-linux-gnu-gcc -Werror -Wa,--fatal-warnings -c -o /dev/null enclave-guest/kitten/drivers/switch.S
	@if $(call arm_target,$(ARM_BARE)); then \
		scripts/setup arm-run && $(MAKE) arm-loader && \
		$(ARM_TEST) --workspace --test loader -- --ignored --skip under_hafnium; \
	else echo "SKIPPED, not passed: the loader's tests need Rust's $(ARM_BARE) target"; fi

test-arm: export HAFNIUM_IMAGE := $(abspath $(HAFNIUM_IMAGE))
test-arm: export KITTEN_IMAGE := $(abspath $(KITTEN_IMAGE))
test-arm:
	@[ -f "$$HAFNIUM_IMAGE" ] && [ -f "$$KITTEN_IMAGE" ] || \
		{ echo "Set HAFNIUM_IMAGE and KITTEN_IMAGE to your binaries; see docs/guides/arm.md." >&2; exit 1; }
	$(MAKE) arm
	$(ARM_TEST) --no-fail-fast --workspace --test loader --test arm -- --include-ignored
