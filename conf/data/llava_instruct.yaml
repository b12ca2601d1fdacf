path: HuggingFaceH4/llava-instruct-mix-vsft  # 259,000 chats, each about one image
split: train
