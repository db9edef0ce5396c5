from_npm grok @xai-official/grok
