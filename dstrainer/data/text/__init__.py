"""From files of text or chats to blocks of tokens."""
