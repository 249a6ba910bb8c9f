! The atca engine, for Fortran 2018. Compile this file with your program, and link as for C.
!
! A field is real(c_float), as u(x, y, channel) or u(x, y, channel, sample). Each function returns ATCA_OK or a kind of
! error, and atca_last_error then gives the message. atca.h documents the types and the constants.
module atca
  use, intrinsic :: iso_c_binding
  implicit none
  private
  public :: atca_open, atca_describe, atca_predict, atca_synchronize, atca_close, atca_last_error, atca_last_warnings

  integer(c_int32_t), parameter, public :: ATCA_OK = 0
  integer(c_int32_t), parameter, public :: ATCA_EFFORT_DEFAULT = 0, ATCA_EFFORT_THRESHOLD = 1, ATCA_EFFORT_BUDGET = 2, &
                                           ATCA_EFFORT_TOLERANCE = 3, ATCA_EFFORT_UNIFORM = 4
  integer(c_int32_t), parameter :: ORDER_FORTRAN = 2, ORDER_FORTRAN_CHANNELS_FIRST = 3, MEMORY_HOST = 0, MEMORY_DEVICE = 1

  type, public :: atca_engine
    type(c_ptr), private :: handle = c_null_ptr
  end type

  type, bind(c), public :: atca_facts
    integer(c_size_t) :: axes = 0, sides(3) = 0, channels = 0, outputs = 0
    real(c_double) :: dt = 0
  end type

  type, bind(c) :: c_options
    type(c_ptr) :: device = c_null_ptr, precision = c_null_ptr, boundaries = c_null_ptr
    integer(c_size_t) :: threads = 0, memory = 0
    integer(c_int32_t) :: regardless = 0
  end type

  type, bind(c) :: c_field
    type(c_ptr) :: data = c_null_ptr
    integer(c_size_t) :: samples = 0, channels = 0, sides(3) = 0
    integer(c_int32_t) :: order = ORDER_FORTRAN, memory = MEMORY_HOST
  end type

  type, bind(c) :: c_parameter
    type(c_ptr) :: name, values
    integer(c_size_t) :: count
  end type

  type, bind(c) :: c_request
    integer(c_int32_t) :: effort = ATCA_EFFORT_DEFAULT, frame = 0
    real(c_double) :: amount = 0
    integer(c_int64_t) :: seed = 0
    type(c_ptr) :: parameters = c_null_ptr
    integer(c_size_t) :: parameter_count = 0
    type(c_ptr) :: stream = c_null_ptr
  end type

  type :: c_text
    character(kind=c_char, len=:), allocatable :: text
  end type

  interface
    integer(c_int32_t) function c_open(model, options, engine) bind(c, name="atca_open")
      import
      character(kind=c_char), intent(in) :: model(*)
      type(c_options), intent(in) :: options
      type(c_ptr), intent(out) :: engine
    end function

    integer(c_int32_t) function c_describe(engine, facts) bind(c, name="atca_describe")
      import
      type(c_ptr), value :: engine
      type(atca_facts), intent(inout) :: facts
    end function

    integer(c_int32_t) function c_predict(engine, input, output, request) bind(c, name="atca_predict")
      import
      type(c_ptr), value :: engine
      type(c_field), intent(in) :: input, output
      type(c_request), intent(in) :: request
    end function

    integer(c_int32_t) function c_synchronize(engine) bind(c, name="atca_synchronize")
      import
      type(c_ptr), value :: engine
    end function

    subroutine c_close(engine) bind(c, name="atca_close")
      import
      type(c_ptr), value :: engine
    end subroutine

    type(c_ptr) function c_last_error() bind(c, name="atca_last_error")
      import
    end function

    type(c_ptr) function c_last_warnings() bind(c, name="atca_last_warnings")
      import
    end function

    integer(c_size_t) function strlen(text) bind(c)
      import
      type(c_ptr), value :: text
    end function
  end interface

contains

  integer function atca_open(engine, model, device, precision, boundaries, threads, memory, regardless) result(status)
    type(atca_engine), intent(out) :: engine
    character(*), intent(in) :: model
    character(*), intent(in), optional :: device, precision, boundaries
    integer, intent(in), optional :: threads
    integer(c_size_t), intent(in), optional :: memory
    logical, intent(in), optional :: regardless
    type(c_text), target :: texts(3)
    type(c_options) :: options

    if (present(device)) options%device = terminated(device, texts(1))
    if (present(precision)) options%precision = terminated(precision, texts(2))
    if (present(boundaries)) options%boundaries = terminated(boundaries, texts(3))
    if (present(threads)) options%threads = threads
    if (present(memory)) options%memory = memory
    if (present(regardless)) options%regardless = merge(1, 0, regardless)
    status = c_open(trim(model)//c_null_char, options, engine%handle)
  end function

  integer function atca_describe(engine, facts) result(status)
    type(atca_engine), intent(in) :: engine
    type(atca_facts), intent(out) :: facts

    status = c_describe(engine%handle, facts)
  end function

  ! Predicts one frame from `input` into `output`. Each of `names` is a parameter, which takes its entry of `values`.
  ! With `channels_first`, the fields are u(channel, x, y). With a `stream`, they are in the GPU's memory.
  integer function atca_predict(engine, input, output, effort, amount, names, values, frame, seed, channels_first, &
                                stream) result(status)
    type(atca_engine), intent(in) :: engine
    real(c_float), intent(in), target, contiguous :: input(..)
    real(c_float), intent(inout), target, contiguous :: output(..)
    integer(c_int32_t), intent(in), optional :: effort
    real(c_double), intent(in), optional :: amount
    character(*), intent(in), optional :: names(:)
    real(c_float), intent(in), target, optional :: values(:)
    integer, intent(in), optional :: frame, seed
    logical, intent(in), optional :: channels_first
    type(c_ptr), intent(in), optional :: stream
    type(c_text), allocatable, target :: texts(:)
    type(c_parameter), allocatable, target :: parameters(:)
    type(atca_facts) :: facts
    type(c_request) :: request
    type(c_field) :: template
    integer :: i

    status = atca_describe(engine, facts)
    if (status /= ATCA_OK) return
    if (present(effort)) request%effort = effort
    if (present(amount)) request%amount = amount
    if (present(frame)) request%frame = frame
    if (present(seed)) request%seed = seed
    if (present(channels_first)) template%order = merge(ORDER_FORTRAN_CHANNELS_FIRST, ORDER_FORTRAN, channels_first)
    if (present(stream)) then
      request%stream = stream
      template%memory = MEMORY_DEVICE
    end if
    if (present(names)) then
      allocate (texts(size(names)), parameters(size(names)))
      do i = 1, size(names)
        ! The library refuses a name that has no value.
        parameters(i) = c_parameter(terminated(names(i), texts(i)), c_null_ptr, 1)
        if (present(values)) then
          if (i <= size(values)) parameters(i)%values = c_loc(values(i))
        end if
      end do
      request%parameter_count = size(names)
      if (size(names) > 0) request%parameters = c_loc(parameters)
    end if
    status = c_predict(engine%handle, described(template, c_loc(input), shape(input, c_size_t), facts%axes), &
                       described(template, c_loc(output), shape(output, c_size_t), facts%axes), request)
  end function

  integer function atca_synchronize(engine) result(status)
    type(atca_engine), intent(in) :: engine

    status = c_synchronize(engine%handle)
  end function

  subroutine atca_close(engine)
    type(atca_engine), intent(inout) :: engine

    call c_close(engine%handle)
    engine%handle = c_null_ptr
  end subroutine

  function atca_last_error() result(message)
    character(:), allocatable :: message

    message = from_c(c_last_error())
  end function

  function atca_last_warnings() result(message)
    character(:), allocatable :: message

    message = from_c(c_last_warnings())
  end function

  ! An array may leave out its last axes where they have length one. The library refuses one with too many.
  type(c_field) function described(template, data, lengths, axes) result(field)
    type(c_field), intent(in) :: template
    type(c_ptr), intent(in) :: data
    integer(c_size_t), intent(in) :: lengths(:), axes
    integer(c_size_t) :: full(axes + 2)

    field = template
    field%data = data
    if (size(lengths) > size(full)) return
    full = 1
    full(:size(lengths)) = lengths
    field%samples = full(axes + 2)
    if (field%order == ORDER_FORTRAN) then
      field%sides(:axes) = full(:axes)
      field%channels = full(axes + 1)
    else
      field%channels = full(1)
      field%sides(:axes) = full(2:axes + 1)
    end if
    if (field%samples == 0) field%channels = 0
  end function

  type(c_ptr) function terminated(text, holder)
    character(*), intent(in) :: text
    type(c_text), intent(out), target :: holder

    holder%text = trim(text)//c_null_char
    terminated = c_loc(holder%text)
  end function

  function from_c(pointer) result(text)
    type(c_ptr), intent(in) :: pointer
    character(:), allocatable :: text
    character(kind=c_char), pointer :: letters(:)

    call c_f_pointer(pointer, letters, [strlen(pointer)])
    allocate (character(size(letters)) :: text)
    text = transfer(letters, text)
  end function
end module
