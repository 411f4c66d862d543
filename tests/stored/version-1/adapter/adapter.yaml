base: whole
base_fingerprint: f568a867b983718173f611c6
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
