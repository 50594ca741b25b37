from oddflow.cli import main

main()
