#!/bin/bash
# Starts secmpi guests as Azure confidential VMs, in a resource group of their own. Their level is `confidential`.
# NOT RUN on Azure: read it before you use it.
#
# Usage: LOCATION=... PARAVISOR=HEX azure.sh up NAME IMAGE NODES OWNER_CIDR
#        azure.sh down NAME
# shellcheck source=configs/clouds/common.sh
. "$(dirname "$0")/common.sh"

upload() {
    local group=$1 account
    account=secmpi$(od -An -N8 -tx1 /dev/urandom | tr -d ' ')
    qemu-img convert -f raw -O vpc -o subformat=fixed,force_size "$image/disk.img" "$scratch/disk.vhd"
    az storage account create -g "$group" --name "$account" --sku Standard_LRS
    az storage container create --account-name "$account" --name images
    az storage blob upload --account-name "$account" --container-name images --type page \
        --name disk.vhd --file "$scratch/disk.vhd"

    # A specialised image is not expected to report to Azure's provisioning service.
    az sig create -g "$group" --gallery-name "$name"
    az sig image-definition create -g "$group" --gallery-name "$name" --gallery-image-definition guest \
        --publisher secmpi --offer guest --sku guest --os-type Linux --os-state Specialized \
        --hyper-v-generation V2 --features SecurityType=ConfidentialVmSupported
    az sig image-version create -g "$group" --gallery-name "$name" --gallery-image-definition guest \
        --gallery-image-version 1.0.0 --os-vhd-storage-account "$account" \
        --os-vhd-uri "https://$account.blob.core.windows.net/images/disk.vhd"
}

up() {
    need az qemu-img
    local group=secmpi-$name source node public private
    : "${LOCATION:?name a region that offers confidential VMs}"
    secmpi image measure --image "$image" --out "$name/policy.toml" \
        --paravisor "${PARAVISOR:?give the SEV-SNP measurement of the paravisor that you trust}"
    [ "$(az group exists --name "$group")" = false ] || die "the resource group $group exists: choose another NAME"
    az group create --name "$group" --location "$LOCATION"
    upload "$group"
    source=$(az sig image-definition show -g "$group" --gallery-name "$name" --gallery-image-definition guest \
        --query id -o tsv)

    # Azure's default rules already let the nodes reach each other.
    az network nsg create -g "$group" --name "$name"
    az network nsg rule create -g "$group" --nsg-name "$name" --name owner --priority 100 --protocol Tcp \
        --source-address-prefixes "$owner_cidr" --destination-port-ranges "$agent_port"

    for node in $(seq -f "$name-%g" 0 $((nodes - 1))); do
        az vm create -g "$group" --name "$node" --image "$source" --specialized --nsg "$name" \
            --size "${MACHINE:-Standard_DC2as_v5}" --security-type ConfidentialVM \
            --os-disk-security-encryption-type VMGuestStateOnly --enable-vtpm true --enable-secure-boot false
        public=$(az vm show -d -g "$group" --name "$node" --query publicIps -o tsv)
        private=$(az vm show -d -g "$group" --name "$node" --query privateIps -o tsv)
        add_node "$node" "$public" "$private"
    done
}

down() {
    need az
    az group delete --yes --name "secmpi-$name"
}

main "$@"
