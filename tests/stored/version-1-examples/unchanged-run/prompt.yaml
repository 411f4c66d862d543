chat: chat
style: chat
