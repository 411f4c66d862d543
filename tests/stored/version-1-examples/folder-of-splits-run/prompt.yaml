instruction: chat
style: chat
