! Steps a blast wave with `euler`, and heats its centre between the frames.
!
!   gfortran $(pkg-config --variable=includedir atca)/atca.f90 blast.f90 $(pkg-config --libs atca) -o blast
program blast
  use, intrinsic :: iso_c_binding, only: c_double, c_float
  use atca
  implicit none
  integer, parameter :: nx = 96, ny = 64, density = 1, energy = 4
  real(c_float) :: u(nx, ny, 4), next(nx, ny, 4)
  type(atca_engine) :: engine
  integer :: frame, x, y

  u = 0
  u(:, :, density) = 1
  u(:, :, energy) = 2.5
  call check(atca_open(engine, "euler"))
  do frame = 1, 8
    do concurrent(x=1:nx, y=1:ny, (x - 41)**2 + (y - 31)**2 < 100)
      u(x, y, energy) = u(x, y, energy) + 0.5
    end do
    call check(atca_predict(engine, u, next, ATCA_EFFORT_BUDGET, 0.25_c_double))
    u = next
  end do
  print "(f8.6)", u(53, 31, density)
  call atca_close(engine)

contains

  subroutine check(status)
    integer, intent(in) :: status

    if (status /= ATCA_OK) error stop atca_last_error()
  end subroutine
end program
