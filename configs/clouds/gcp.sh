#!/bin/bash
# Starts secmpi guests on Google Cloud, in gcloud's current project. Their level is `measured`.
# NOT RUN on Google Cloud: read it before you use it.
#
# Usage: ZONE=... BUCKET=... AUTHORITY=ca.pem gcp.sh up NAME IMAGE NODES OWNER_CIDR
#        ZONE=... gcp.sh down NAME
# shellcheck source=configs/clouds/common.sh
. "$(dirname "$0")/common.sh"

up() {
    need gcloud tar
    : "${ZONE:?name a zone that offers SEV-SNP}" "${BUCKET:?name a Cloud Storage bucket for the upload}"
    secmpi image measure --image "$image" --out "$name/policy.toml" \
        --provider-root "${AUTHORITY:?name the certificate of the Google authority that issues attestation keys}"

    # Google takes a file named disk.raw, of whole GiB.
    cp "$image/disk.img" "$scratch/disk.raw"
    truncate --size %1G "$scratch/disk.raw"
    tar --format=oldgnu -C "$scratch" -Sczf "$scratch/$name.tar.gz" disk.raw
    gcloud storage cp "$scratch/$name.tar.gz" "gs://$BUCKET/$name.tar.gz"
    gcloud compute images create "$name" --source-uri "gs://$BUCKET/$name.tar.gz" \
        --guest-os-features UEFI_COMPATIBLE,SEV_SNP_CAPABLE,GVNIC
    gcloud storage rm "gs://$BUCKET/$name.tar.gz"

    gcloud compute firewall-rules create "$name-owner" --target-tags "$name" \
        --source-ranges "$owner_cidr" --allow "tcp:$agent_port"
    gcloud compute firewall-rules create "$name-peers" --target-tags "$name" \
        --source-tags "$name" --allow "tcp:$agent_port-$last_port"

    local node public private
    for node in $(seq -f "$name-%g" 0 $((nodes - 1))); do
        gcloud compute instances create "$node" --zone "$ZONE" --image "$name" --tags "$name" \
            --labels "secmpi-cluster=$name" --machine-type "${MACHINE:-n2d-standard-2}" \
            --confidential-compute-type SEV_SNP --min-cpu-platform 'AMD Milan' --maintenance-policy TERMINATE \
            --shielded-vtpm --no-shielded-secure-boot --no-service-account --no-scopes
        read -r public private < <(gcloud compute instances describe "$node" --zone "$ZONE" \
            --format 'value(networkInterfaces[0].accessConfigs[0].natIP,networkInterfaces[0].networkIP)')
        add_node "$node" "$public" "$private"
    done
}

# It goes on after a failure, so that it also clears up after an `up` that stopped half way.
down() {
    need gcloud
    local failed=0
    gcloud compute instances list --zones "${ZONE:?name the zone}" --filter "labels.secmpi-cluster~^$name\$" \
        --format 'value(name)' | xargs -r gcloud compute instances delete --quiet --zone "$ZONE" || failed=1
    gcloud compute firewall-rules delete --quiet "$name-owner" "$name-peers" || failed=1
    gcloud compute images delete --quiet "$name" || failed=1
    [ $failed = 0 ] || die "something was not deleted: see above"
}

main "$@"
