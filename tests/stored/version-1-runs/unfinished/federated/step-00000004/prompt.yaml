completion: plain
style: plain
