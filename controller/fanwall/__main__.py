from fanwall.cli import main

main()
