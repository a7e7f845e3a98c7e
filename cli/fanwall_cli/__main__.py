from fanwall_cli import main

main()
