#!/bin/bash
# Starts secmpi guests on AWS with SEV-SNP, in the default VPC of the current region. Their level is `unattested`:
# AWS's report covers firmware alone, and its TPM has no certificate, so nothing proves which image runs.
# NOT RUN on AWS: read it before you use it. The account needs VM Import's role `vmimport`.
#
# Usage: BUCKET=... aws.sh up NAME IMAGE NODES OWNER_CIDR
#        aws.sh down NAME
# shellcheck source=configs/clouds/common.sh
. "$(dirname "$0")/common.sh"

ec2() { aws ec2 "$@" --output text; }

# Prints the new AMI's ID.
upload() {
    local task snapshot
    aws s3 cp "$image/disk.img" "s3://$BUCKET/secmpi-$name.raw" >&2
    task=$(ec2 import-snapshot --query ImportTaskId \
        --disk-container "Format=RAW,UserBucket={S3Bucket=$BUCKET,S3Key=secmpi-$name.raw}")
    ec2 wait snapshot-imported --import-task-ids "$task"
    aws s3 rm "s3://$BUCKET/secmpi-$name.raw" >&2
    snapshot=$(ec2 describe-import-snapshot-tasks --import-task-ids "$task" \
        --query 'ImportSnapshotTasks[0].SnapshotTaskDetail.SnapshotId')
    ec2 create-tags --resources "$snapshot" --tags "Key=secmpi-cluster,Value=$name"
    ec2 register-image --name "secmpi-$name" --architecture x86_64 --virtualization-type hvm --boot-mode uefi \
        --ena-support --root-device-name /dev/xvda --query ImageId \
        --block-device-mappings "DeviceName=/dev/xvda,Ebs={SnapshotId=$snapshot,DeleteOnTermination=true}"
}

up() {
    need aws
    local ami group ids instances index=0 public private
    : "${BUCKET:?name an S3 bucket for the upload}"
    printf 'version = 1\nminimum = "unattested"\n' >"$name/policy.toml"
    ami=$(upload)

    group=$(ec2 create-security-group --group-name "secmpi-$name" --description "secmpi nodes" --query GroupId)
    ec2 authorize-security-group-ingress --group-id "$group" --protocol tcp --port "$agent_port" --cidr "$owner_cidr"
    ec2 authorize-security-group-ingress --group-id "$group" --protocol tcp --port "$agent_port-$last_port" \
        --source-group "$group"

    ids=$(ec2 run-instances --image-id "$ami" --count "$nodes" --instance-type "${MACHINE:-m6a.large}" \
        --cpu-options AmdSevSnp=enabled --metadata-options HttpEndpoint=disabled --security-group-ids "$group" \
        --tag-specifications "ResourceType=instance,Tags=[{Key=secmpi-cluster,Value=$name}]" \
        --query 'Instances[].InstanceId')
    read -ra instances <<<"$ids"
    ec2 wait instance-running --instance-ids "${instances[@]}"
    ec2 describe-instances --instance-ids "${instances[@]}" \
        --query 'Reservations[].Instances[].[PublicIpAddress,PrivateIpAddress]' | while read -r public private; do
        add_node "$name-$((index++))" "$public" "$private"
    done
}

down() {
    need aws
    local tagged="Name=tag:secmpi-cluster,Values=$name" found id
    found=$(ec2 describe-instances --filters "$tagged" --query 'Reservations[].Instances[].InstanceId')
    for id in $found; do ec2 terminate-instances --instance-ids "$id"; done
    for id in $found; do ec2 wait instance-terminated --instance-ids "$id"; done
    found=$(ec2 describe-images --owners self --filters "Name=name,Values=secmpi-$name" --query 'Images[].ImageId')
    for id in $found; do ec2 deregister-image --image-id "$id"; done
    found=$(ec2 describe-snapshots --owner-ids self --filters "$tagged" --query 'Snapshots[].SnapshotId')
    for id in $found; do ec2 delete-snapshot --snapshot-id "$id"; done
    ec2 delete-security-group --group-name "secmpi-$name"
}

main "$@"
