from ageval.cli.app import main

main()
