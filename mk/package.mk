# make install   copies the built tree to PREFIX; a directory of your own needs no root
# make deb       writes build/secmpi_VERSION_ARCH.deb
PREFIX ?= /usr/local

.PHONY: install deb

install: all
	scripts/install '$(PREFIX)' '$(DESTDIR)'

deb: all
	@scripts/setup deb
	scripts/make-deb
