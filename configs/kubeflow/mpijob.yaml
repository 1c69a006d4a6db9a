# An MPIJob in which `secmpi run` stands where `mpirun` stood. No kubelet has run this file; docs/guides/kubeflow.md says what
# has been tested.
#
# The image needs Open MPI with UCX, ssh and sshd, your program, and for the launcher secmpi. Its user and its sshd are
# set up as in mpi-operator's base image.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: solver
spec:
  slotsPerWorker: 2
  sshAuthMountPath: /home/mpiuser/.ssh
  runPolicy:
    cleanPodPolicy: Running
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          containers:
            - name: launcher
              image: registry.example/solver
              # To check the workers first, use [secmpi, doctor, --policy, unattested].
              command: [secmpi, run, --policy, unattested, -np, "4", /home/mpiuser/solver]
              securityContext:
                runAsUser: 1000
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: worker
              image: registry.example/solver
              command: [/usr/sbin/sshd, -De, -f, /home/mpiuser/.sshd_config]
              securityContext:
                runAsUser: 1000
                # The runtime's own profiles forbid user namespaces, and mounts within them.
                seccompProfile:
                  type: Unconfined
                appArmorProfile:
                  type: Unconfined
              volumeMounts:
                # For the job's private network.
                - name: tun
                  mountPath: /dev/net/tun
          volumes:
            - name: tun
              hostPath:
                path: /dev/net/tun
                type: CharDevice
