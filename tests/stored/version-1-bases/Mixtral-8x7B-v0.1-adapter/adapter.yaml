base: /tmp/st13/Mixtral-8x7B-v0.1
base_fingerprint: 76a392ec83bfafc9bd252020
lora:
  alpha: 16.0
  dropout: 0.0
  head: false
  key: false
  mlp: true
  projection: false
  query: true
  r: 2
  value: true
quantize: null
