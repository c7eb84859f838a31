apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data: {colour: red}
---
apiVersion: v1
kind: Secret
metadata: {name: password}
stringData: {password: first}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  progressDeadlineSeconds: 3600
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      runtimeClassName: cryptvmm
      terminationGracePeriodSeconds: 600
      initContainers:
        - name: init
          image: nginx:1
          env: [{name: PAGE, value: one}]
          command: [sh, -ec, 'test ! -e /srv/index.html; echo $PAGE >/srv/index.html; touch /srv/ready /srv/alive']
          securityContext: {runAsUser: 33}
          volumeMounts: [{name: site, mountPath: /srv}]
      containers:
        - name: nginx
          image: nginx:1
          volumeMounts: [{name: site, mountPath: /srv, readOnly: true}]
          startupProbe: {tcpSocket: {port: 80}, periodSeconds: 5, timeoutSeconds: 60, failureThreshold: 200}
          readinessProbe: {httpGet: {port: 80, path: /ready}, timeoutSeconds: 60, failureThreshold: 1}
        - name: sidecar
          image: busybox:1.37
          command: [sh, -c, 'trap exit TERM; touch /srv/alive; httpd -p 127.0.0.1:81 -h /settings; echo sidecar is up; sleep 99999 & wait']
          livenessProbe: {exec: {command: [test, -e, /srv/alive]}, initialDelaySeconds: 20, periodSeconds: 20, timeoutSeconds: 120, failureThreshold: 2}
          volumeMounts:
            - {name: site, mountPath: /srv}
            - {name: settings, mountPath: /settings}
            - {name: password, mountPath: /secret}
      volumes:
        - {name: site, emptyDir: {}}
        - {name: settings, configMap: {name: settings}}
        - {name: password, secret: {secretName: password}}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: db}
spec:
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteOnce]
  local: {path: /var/lib/claims/db}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: Exists}]}]}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  selector: {matchLabels: {app: db}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
  template:
    metadata: {labels: {app: db}}
    spec:
      runtimeClassName: cryptvmm
      securityContext: {runAsUser: 70, fsGroup: 2000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: db
          image: busybox:1.37
          # Only the sandbox's sysctl lets this user have the port.
          command: [sh, -ec, 'trap exit TERM; httpd -p 80 -h /data; sleep 99999 & wait']
          livenessProbe: {tcpSocket: {port: 80}, initialDelaySeconds: 60, timeoutSeconds: 60, failureThreshold: 1}
          resources: {limits: {memory: 100Mi, cpu: 900m}, requests: {cpu: 10m}}
          volumeMounts: [{name: data, mountPath: /data}, {name: token, mountPath: /token}]
      volumes:
        - name: token
          projected: {sources: [{serviceAccountToken: {path: token, expirationSeconds: 600}}]}
---
# The control: under runc, the same search finds what was written.
apiVersion: v1
kind: Pod
metadata: {name: plain}
spec:
  restartPolicy: Never
  containers:
    - name: plain
      image: busybox:1.37
      command: [sh, -c, 'echo a secret row >/data/row']
      volumeMounts: [{name: data, mountPath: /data}]
  volumes: [{name: data, hostPath: {path: /var/lib/claims/plain, type: DirectoryOrCreate}}]
