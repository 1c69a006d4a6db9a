# make install   copies the built tree to PREFIX; a directory of your own needs no root
# make deb       writes build/secmpi_VERSION_ARCH.deb
# make test-deb  also unpacks and tries it
PREFIX ?= /usr/local

.PHONY: install deb test-deb

install: all
	scripts/install '$(PREFIX)' '$(DESTDIR)'

deb: all
	@scripts/setup deb
	scripts/make-deb

test-deb: deb
	scripts/check-deb "$$(ls -t build/secmpi_*.deb | head -n 1)" build/examples/pi
