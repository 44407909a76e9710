# The URL at which members reach this API server. Empty: the one in the kubeconfig of whoever
# runs `tombolo invite`.
url: ""

# Each member gets a /18 of this for its nodes' transit addresses, and a /16 of the alias pool.
# No member may use either pool for anything else. A change affects only later members.
transitPool: 252.0.0.0/8
aliasPool: 248.0.0.0/6

# The set's identity. Empty: the UID of the broker's namespace. A broker that replaces a lost one
# needs the old identity, which `tombolo broker init --recover-from` sets.
clusterSet: ""
