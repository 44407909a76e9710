apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tombolo.metadata" "controller" | nindent 2 }}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels:
      {{- include "tombolo.selector" "controller" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tombolo.selector" "controller" | nindent 8 }}
    spec:
      serviceAccountName: tombolo-controller
      enableServiceLinks: false
      priorityClassName: {{ default "" .Values.controller.priorityClassName | quote }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") (default dict .Values.controller.nodeSelector) | toJson }}
      {{- with .Values.controller.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "tombolo.selector" "controller" | nindent 14 }}
      containers:
        - name: controller
          {{- include "tombolo.image" . | nindent 10 }}
          args:
            - run
            - controller
            - --name=$(POD_NAME)
            - --listen=0.0.0.0:8080
            - --invitation-secret={{ default "tombolo-invitation" .Values.invitationSecret }}
            - --log-level={{ .Values.logLevel }}
            - --log-format={{ default "text" .Values.logFormat }}
            {{- if .Values.services.enabled }}
            - --dns-listen=0.0.0.0:5353
            - --dns-ttl={{ .Values.services.dns.ttl }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 8080}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- range .Values.controller.env }}
            - {{ toJson . }}
            {{- end }}
          readinessProbe:
            httpGet: {port: 8080, path: /readyz}
            periodSeconds: 2
          resources: {{ default dict .Values.controller.resources | toJson }}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- include "tombolo.unprivileged" . | nindent 10 }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/tombolo}
      volumes:
        # What DNS answers from, if the container restarts while the API server is away.
        - {name: state, emptyDir: {}}
