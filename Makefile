# make         builds the relocatable tree build/{bin,lib,libexec,share}
# make demo    runs an example across two simulated nodes
# make test    runs the tests; TESTS=WORD picks some by name
# make lint    checks formatting and runs the linters
#
# PROFILE=dev builds faster and runs slower. SETUP=no leaves the system's packages alone.
# TEST_PROFILE=dev compiles only the tests themselves that way, and the programs that they run as PROFILE says.
# Further targets are in mk/.

PROFILE ?= release
TEST_PROFILE ?= $(PROFILE)
SETUP ?= yes
CARGO ?= scripts/cargo
MPICC ?= mpicc
export SETUP

CARGO_FLAGS = --locked --profile $(PROFILE)
TEST_FLAGS = --locked --profile $(TEST_PROFILE)
output_of = $(or $(CARGO_TARGET_DIR),target)/$(if $(filter dev,$1),debug,$1)
CARGO_OUT = $(call output_of,$(PROFILE))
TEST_OUT = $(call output_of,$(TEST_PROFILE))

.PHONY: all setup programs demo test lint clean
# Cargo already uses every processor, and nothing can be compiled before `setup` is done.
.NOTPARALLEL:
.DELETE_ON_ERROR:

all: programs build/examples/pi

setup:
	@scripts/setup build run

programs: setup
	$(CARGO) build $(CARGO_FLAGS) --workspace
	@scripts/assemble $(CARGO_OUT) build

build/examples/%: examples/%.c
	@mkdir -p $(@D)
	$(MPICC) -std=c11 -O2 -Wall -Wextra $(CFLAGS) $(LDFLAGS) -o $@ $<

demo: all
	build/bin/secmpi run --local 2 -np 2 build/examples/pi

test: all synthetic
	@scripts/setup test
	$(CARGO) test $(TEST_FLAGS) --workspace --no-fail-fast -- $(TESTS)

lint: setup
	@scripts/setup lint
	scripts/lint $(TEST_FLAGS)

clean:
	rm -rf build target

include $(wildcard mk/*.mk)
