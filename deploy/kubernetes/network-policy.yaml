# Only gateways reach a node. Probes come from the pod's own host, which no policy blocks.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: aenv-node
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: aenv
      app.kubernetes.io/component: node
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: aenv
              app.kubernetes.io/component: gateway
      ports:
        - port: cluster
