base: /tmp/optimist-samples/run
base_fingerprint: 021fc3032d64348ae7357144
lora:
  alpha: 16.0
  dropout: 0.0
  head: false
  key: false
  mlp: false
  projection: false
  query: true
  r: 2
  value: true
quantize: null
