# Build the image from examples/Dockerfile, push it to your registry, and then:
#   kubectl create secret generic eqdv-catalog --from-file=.pyiceberg.yaml
#   kubectl apply -f examples/deployment.yaml
#
# The limits are for a fleet of up to 50 tables, with 25,000 snapshots each and 200,000,000 rows in all. That many
# snapshots add up in five days, which is the default retention, if a writer commits three times a minute.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: eqdv
spec:
  # Two jobs on one table are safe, but waste work.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: eqdv
  template:
    metadata:
      labels:
        app.kubernetes.io/name: eqdv
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # Time for the cycles under way. A kill after that is safe too.
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
      containers:
        - name: eqdv
          image: registry.example.com/eqdv:0.3.0
          args:
            - stream
            - cdc.*
            - --compact
            - --expire
            - --json
            # Without it, each start builds the indexes anew.
            - --index-location=/var/lib/eqdv
            - --metrics-host=0.0.0.0
            - --metrics-port=9464
          env:
            - name: PYICEBERG_HOME
              value: /etc/eqdv
          ports:
            - name: metrics
              containerPort: 9464
          startupProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 5
            failureThreshold: 24
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          # eqdv reads the container's memory limit, and shares it among the tables.
          # The ephemeral storage is that of the two volumes below, and room for the log.
          resources:
            requests: { cpu: "2", memory: 2Gi, ephemeral-storage: 41Gi }
            limits: { memory: 2Gi, ephemeral-storage: 41Gi }
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            # The running job takes up changed credentials from here. With a subPath, the file would never change.
            - name: catalog
              mountPath: /etc/eqdv
              readOnly: true
            - name: index
              mountPath: /var/lib/eqdv
            - name: temporary
              mountPath: /tmp
      volumes:
        - name: catalog
          secret:
            secretName: eqdv-catalog
        # It outlasts a restart of the container. To outlast the pod, use a claim or an s3:// location.
        # An index takes up to 32 bytes a row for UUID keys, and a merge may hold a second copy for a while.
        - name: index
          emptyDir: { sizeLimit: 16Gi }
        # After a kill, the next container finds here which work was running, and does the other tables first.
        # Two sorted compactions may spill here at once. Each has up to 4 GiB of files, and this allows for rows that
        # take three times that. Neither volume may be in memory, or its files would count against the memory limit.
        - name: temporary
          emptyDir: { sizeLimit: 24Gi }
