# make demo-vm   runs an example across two attested virtual machines
# make test-vm   runs the tests that boot guests, under software emulation
.PHONY: setup-vm demo-vm test-vm

# Images are built from apt's lists, and a stale list names packages that the mirror no longer has.
setup-vm:
	@scripts/setup vm
	@if [ "$(SETUP)" != no ] && [ "$$(id -u)" = 0 ]; then apt-get -qq update || true; fi

demo-vm: all setup-vm
	build/bin/secmpi image build --out build/demo/image --add build/examples/pi
	build/bin/secmpi vm up --nodes 2 --image build/demo/image --cluster build/demo/cluster
	trap 'build/bin/secmpi vm down --cluster build/demo/cluster' EXIT; trap 'exit 130' INT TERM; \
	build/bin/secmpi shell --cluster build/demo/cluster -c 'mpirun -np 2 -x UCX_TLS=sectcp pi'

# An independent implementation of the SEV-SNP launch digest. Debian 12 does not package it.
ORACLE := target/sev-snp-measure/bin/sev-snp-measure
$(ORACLE): | setup-vm
	python3 -m venv target/sev-snp-measure
	target/sev-snp-measure/bin/pip install -q 'sev-snp-measure==0.0.*'

# Two at a time: more would only make each test's guests wait for a processor.
test-vm: all setup-vm $(ORACLE)
	PATH="$$PATH:$(abspath $(dir $(ORACLE)))" \
	$(CARGO) test $(TEST_FLAGS) --workspace --test vm -- --ignored --test-threads 2 $(TESTS)
