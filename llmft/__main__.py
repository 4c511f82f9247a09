from llmft.cli.main import main

main()
