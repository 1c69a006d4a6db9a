# make install   copies the built tree to PREFIX; a directory of your own needs no root
# make deb       writes build/secmpi_VERSION_ARCH.deb
# make test-deb  also unpacks and tries it
# make dist      writes build/secmpi-VERSION-x86_64.tar.gz, for any Linux with glibc 2.28; it needs micromamba
# make wheel     packs that as a wheel, and `make conda` as a conda package
PREFIX ?= /usr/local
DIST_TOOLS ?= target/dist-tools
VERSION = $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
TARBALL = build/secmpi-$(VERSION)-x86_64.tar.gz

.PHONY: install deb test-deb dist wheel conda

install: all
	scripts/install '$(PREFIX)' '$(DESTDIR)'

deb: all
	@scripts/setup deb
	scripts/make-deb

test-deb: deb
	scripts/check-deb "$$(ls -t build/secmpi_*.deb | head -n 1)" build/examples/pi

$(DIST_TOOLS)/ready: packaging/tools.txt
	micromamba create -q -y -p '$(abspath $(@D))' --override-channels -c conda-forge $$(sed '/^#/d' $<)
	touch $@

dist: setup $(DIST_TOOLS)/ready
	packaging/make-dist '$(DIST_TOOLS)'

wheel: dist
	packaging/make-wheel '$(DIST_TOOLS)' $(TARBALL)

conda: dist
	SECMPI_VERSION=$(VERSION) SECMPI_TARBALL='$(abspath $(TARBALL))' '$(DIST_TOOLS)/bin/rattler-build' build \
		--recipe packaging/recipe.yaml --channel conda-forge --output-dir build/conda
