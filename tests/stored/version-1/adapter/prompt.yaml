instruction: plain
style: plain
