style: plain
