from_npm pi-acp @earendil-works/pi-coding-agent pi-acp
