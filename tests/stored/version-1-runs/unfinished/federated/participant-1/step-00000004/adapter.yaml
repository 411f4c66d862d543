base: /tmp/golden/base
base_fingerprint: a05f4a86783593f29ab26409
lora:
  alpha: 16.0
  dropout: 0.1
  head: true
  key: false
  mlp: true
  projection: false
  query: true
  r: 2
  value: true
quantize: null
