apiVersion: v1
kind: Pod
metadata: {name: NAME}
spec:
  runtimeClassName: CLASS
  restartPolicy: Never
  securityContext: {runAsUser: 70, fsGroup: 2000}
  initContainers:
    - name: init
      image: busybox:1.37
      command: [sh, -ec, 'cd /work; mkdir etc; echo setting >etc/app.conf; chmod 600 etc/app.conf; echo held >/memory/file']
      volumeMounts: [{name: work, mountPath: /work}, {name: memory, mountPath: /memory}]
  containers:
    - name: main
      image: busybox:1.37
      command:
        - sh
        - -ec
        - |
          cat /etc/app.conf /memory/file
          touch /cache/new /part/new
          stat -c '%n %u %g %a' /etc/app.conf /cache /work/var/cache/new /memory /memory/part/new
          head -c 5M /dev/zero 2>&1 >/memory/big || rm /memory/big
          echo more >/memory/file
          echo last words >/dev/termination-log
      volumeMounts:
        - {name: work, mountPath: /etc/app.conf, subPath: etc/app.conf, readOnly: true}
        - {name: work, mountPath: /cache, subPath: var/cache}
        - {name: work, mountPath: /work}
        - {name: memory, mountPath: /memory}
        - {name: memory, mountPath: /part, subPath: part}
  volumes:
    - {name: work, emptyDir: {}}
    - {name: memory, emptyDir: {medium: Memory, sizeLimit: 4Mi}}
