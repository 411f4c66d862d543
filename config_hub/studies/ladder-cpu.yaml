# A ladder of four tiny sizes for `optimist scaling`, in about ten minutes on two cores. It needs --data.path.
sizes: [60K, 100K, 170K, 280K]
tokens_per_parameter: [5, 10, 20, 40]
